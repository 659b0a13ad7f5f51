website:
  sidebar:
    contents:
      - index.ipynb
      - assembly.ipynb
      - batches.ipynb
      - blame.ipynb
      - budget.ipynb
      - callback.ipynb
      - checks.ipynb
      - cli.ipynb
      - comparison.ipynb
      - conditions.ipynb
      - copies.ipynb
      - demo.ipynb
      - devices.ipynb
      - errors.ipynb
      - expectations.ipynb
      - fitting.ipynb
      - guard.ipynb
      - history.ipynb
      - learner.ipynb
      - logs.ipynb
      - loop.ipynb
      - main.ipynb
      - performance.ipynb
      - metric_state.ipynb
      - metrics.ipynb
      - modes.ipynb
      - optimizers.ipynb
      - own_loss.ipynb
      - package.ipynb
      - rate_finder.ipynb
      - replay.ipynb
      - resuming.ipynb
      - rng.ipynb
      - run.ipynb
      - schedules.ipynb
      - script.ipynb
      - settings.ipynb
      - signals.ipynb
      - state.ipynb
      - steps.ipynb
      - stride.ipynb
      - tally.ipynb
      - testing.ipynb
      - tracing.ipynb
      - trainer.ipynb
      - tree.ipynb
      - update.ipynb
      - validation.ipynb
      - section: callbacks
        contents:
          - callbacks/averaging.ipynb
          - callbacks/early_stopping.ipynb
          - callbacks/freezing.ipynb
          - callbacks/gradients.ipynb
          - callbacks/hook.ipynb
          - callbacks/keys.ipynb
          - callbacks/kit.ipynb
          - callbacks/layer_stats.ipynb
          - callbacks/mixup.ipynb
          - callbacks/penalties.ipynb
          - callbacks/rates.ipynb
          - callbacks/recompute.ipynb
          - callbacks/rewind.ipynb
          - callbacks/system.ipynb
          - callbacks/tensorboard.ipynb
        href: callbacks/index.ipynb
      - section: checkpoint
        contents:
          - checkpoint/folder.ipynb
          - checkpoint/format.ipynb
          - checkpoint/keeper.ipynb
          - checkpoint/memory.ipynb
          - checkpoint/plain.ipynb
          - checkpoint/record.ipynb
          - checkpoint/retention.ipynb
          - checkpoint/savers.ipynb
          - checkpoint/shelf.ipynb
          - checkpoint/store.ipynb
        href: checkpoint/index.ipynb
      - section: display
        contents:
          - display/charts.ipynb
          - display/journal.ipynb
          - display/kernel.ipynb
          - display/live.ipynb
          - display/pace.ipynb
          - display/page.ipynb
          - display/pictures.ipynb
          - display/plots.ipynb
          - display/story.ipynb
          - display/summary.ipynb
          - display/text.ipynb
          - display/widget.ipynb
        href: display/index.ipynb
      - section: feed
        contents:
          - feed/base.ipynb
          - feed/identity.ipynb
          - feed/indexed.ipynb
          - feed/streams.ipynb
          - feed/workers.ipynb
        href: feed/index.ipynb
      - section: guides
        contents:
          - guides/callbacks.ipynb
          - guides/mistakes.ipynb
          - guides/nans.ipynb
          - guides/notebook.ipynb
          - guides/phases.ipynb
          - guides/scripts.ipynb
      - section: handwriting
        contents:
          - handwriting/batching.ipynb
          - handwriting/checks.ipynb
          - handwriting/ctc.ipynb
          - handwriting/images.ipynb
          - handwriting/lines.ipynb
          - handwriting/recogniser.ipynb
          - handwriting/symbols.ipynb
          - handwriting/tables.ipynb
        href: handwriting/index.ipynb
      - section: preflight
        contents:
          - preflight/augmentation.ipynb
          - preflight/check.ipynb
          - preflight/dry_run.ipynb
          - preflight/flow.ipynb
          - preflight/gate.ipynb
          - preflight/integrity.ipynb
          - preflight/labels.ipynb
          - preflight/losses.ipynb
          - preflight/machine.ipynb
          - preflight/parameters.ipynb
          - preflight/probe.ipynb
          - preflight/rates.ipynb
          - preflight/readers.ipynb
          - preflight/registry.ipynb
          - preflight/report.ipynb
          - preflight/sample.ipynb
          - preflight/splits.ipynb
          - preflight/undo.ipynb
          - preflight/watch.ipynb
        href: preflight/index.ipynb
      - section: tutorials
        contents:
          - tutorials/01_images.ipynb
          - tutorials/02_table.ipynb
          - tutorials/03_finetuning.ipynb
          - tutorials/04_language_model.ipynb
          - tutorials/05_gan.ipynb
          - tutorials/06_handwriting.ipynb
