# Tests every change, and publishes main's site. In the repository's settings, set Pages' source to "GitHub Actions".
name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      NBTRAIN_CHROMIUM: /usr/bin/google-chrome
      # torch's build for the CPU, without gigabytes of CUDA
      PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: quarto-dev/quarto-actions/setup@v2
        with:
          version: 1.9.38
      - run: .ci/run
      - uses: actions/upload-pages-artifact@v4
        with:
          path: _docs

  publish:
    if: github.ref == 'refs/heads/main' && github.event_name != 'pull_request'
    needs: test
    runs-on: ubuntu-24.04
    concurrency: pages
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v4
