project:
  output-dir: _docs

website:
  title: "nbtrain"
  site-url: "/"
  description: "A notebook-first PyTorch trainer that checks before it starts, explains when it fails and never loses a run"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
