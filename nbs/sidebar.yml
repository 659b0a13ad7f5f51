# `auto:` stands for the notebooks that match it and have no other place. `make test` fails if one is left out.
website:
  sidebar:
    contents:
      - text: Overview
        href: index.ipynb
      - getting_started.ipynb
      - section: Tutorials
        contents:
          - auto: tutorials/*
      - section: Guides
        contents:
          - guides/notebook.ipynb
          - text: Preflight
            href: guides/mistakes.ipynb
          - guides/nans.ipynb
          - guides/resume.ipynb
          - guides/callbacks.ipynb
          - guides/many_gpus.ipynb
          - auto: guides/*
          - guides/coming_from.ipynb
      - section: Reference
        contents:
          - reference.ipynb
          - trainer.ipynb
          - run.ipynb
          - history.ipynb
          - comparison.ipynb
          - rate_finder.ipynb
          - feed/index.ipynb
          - batches.ipynb
          - steps.ipynb
          - compiling.ipynb
          - metrics.ipynb
          - schedules.ipynb
          - conditions.ipynb
          - checks.ipynb
          - expectations.ipynb
          - errors.ipynb
          - script.ipynb
          - launching/index.ipynb
          - section: Callbacks
            contents:
              - callbacks/index.ipynb
              - callback.ipynb
              - state.ipynb
              - auto: callbacks/*
          - section: Checkpoints
            contents:
              - checkpoint/index.ipynb
              - checkpoint/keeper.ipynb
              - checkpoint/retention.ipynb
              - checkpoint/store.ipynb
              - checkpoint/savers.ipynb
              - checkpoint/format.ipynb
          - section: Preflight
            contents:
              - preflight/index.ipynb
              - preflight/registry.ipynb
              - preflight/check.ipynb
              - preflight/report.ipynb
          - section: Handwriting
            contents:
              - handwriting/index.ipynb
              - auto: handwriting/*
          - compatibility.ipynb
      - performance.ipynb
      - limits.ipynb
      - text: "---"
      # The last section's pages show the package's code. Elsewhere it is folded away.
      - section: The source
        contents:
          - CONTRIBUTING.md
          - section: Entry
            contents:
              - package.ipynb
              - cli.ipynb
              - main.ipynb
              - logs.ipynb
              - demo.ipynb
              - testing.ipynb
          - section: Front door
            contents:
              - arguments.ipynb
              - assembly.ipynb
              - fitting.ipynb
              - resuming.ipynb
              - replanning.ipynb
              - settings.ipynb
          - section: Callbacks
            contents:
              - callbacks/kit.ipynb
              - callbacks/keys.ipynb
          - section: Checkpoints
            contents:
              - auto: checkpoint/*
          - section: Preflight
            contents:
              - auto: preflight/*
          - section: Display
            contents:
              - display/index.ipynb
              - auto: display/*
          - section: Engine
            contents:
              - loop.ipynb
              - stride.ipynb
              - update.ipynb
              - shortcuts.ipynb
              - guard.ipynb
              - blame.ipynb
              - replay.ipynb
              - tracing.ipynb
              - own_loss.ipynb
              - validation.ipynb
              - learner.ipynb
              - optimizers.ipynb
              - modes.ipynb
              - budget.ipynb
              - signals.ipynb
              - auto: feed/*
          - section: Several processes
            contents:
              - parallel/index.ipynb
              - auto: parallel/*
              - auto: launching/*
          - section: Vocabulary
            contents:
              - tally.ipynb
              - metric_state.ipynb
          - section: Ground
            contents:
              - rng.ipynb
              - tree.ipynb
              - copies.ipynb
              - devices.ipynb
              - world.ipynb
              - shards.ipynb
