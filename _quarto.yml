project:
  type: website

format:
  html:
    theme:
      light: cosmo
      dark: darkly
    toc: true
    keep-md: true
  commonmark: default

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating

metadata-files: [nbdev.yml, sidebar.yml]
