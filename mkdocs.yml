site_name: qtorch
site_description: A differentiable quantum-circuit simulator for PyTorch
use_directory_urls: false  # so that the pages also open without a server
exclude_docs: |
  docstrings.py
  __pycache__/
watch: [README.md, CHANGELOG.md, qtorch]
extra_css: [style.css]

validation:
  invalid_links: true
  invalid_link_anchors: true

theme:
  font: false  # the default comes from the web
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.snippets: {check_paths: true}
  - pymdownx.superfences
  - tables
  - toc: {permalink: true}

plugins:
  - search:
      separator: '[\s\-,:!=\[\]()"`/.]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/docstrings.py]
            filters: ["!^_", "^__call__$"]
            members_order: source
            group_by_category: false
            merge_init_into_class: true
            docstring_section_style: list
            separate_signature: true
            show_signature_annotations: true
            line_length: 80
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Start:
      - start.md
      - tutorial.md
      - recipes.md
      - pennylane.md
      - qiskit.md
      - demos.md
  - Circuits:
      - expressions.md
      - observables.md
      - matrices.md
      - dynamics.md
      - templates.md
      - chemistry.md
      - sparse.md
      - noise.md
      - openqasm.md
  - Running:
      - simulators.md
      - derivatives.md
      - wide.md
      - pauli.md
      - devices.md
      - sharded.md
      - storage.md
      - performance.md
  - Reference:
      - Conventions and gates: reference.md
      - reference/circuits.md
      - reference/measurements.md
      - reference/running.md
      - reference/templates.md
      - reference/tools.md
      - reference/bridges.md
  - Project:
      - architecture.md
      - Contributing: contributing.md
      - Changelog: changelog.md
