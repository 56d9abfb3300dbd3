site_name: fnhooks
theme:
  name: readthedocs
  highlightjs: false
hooks: [docs/site_hooks.py]
exclude_docs: "*.py"
extra_css: [site.css]
validation:
  anchors: warn
markdown_extensions:
  - tables
  - toc
  - pymdownx.superfences
  - pymdownx.highlight:
      noclasses: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_signature_annotations: false
            heading_level: 3
            members_order: source
            docstring_section_style: list
nav:
  - Home: index.md
  - tutorial.md
  - concepts.md
  - Guides:
      - checkpoints.md
      - recovery.md
      - clusters.md
      - logs.md
      - stages.md
      - writing-hooks.md
      - testing.md
      - recipes.md
      - migrating.md
  - Reference pages:
      - reference.md
      - api.md
      - file-formats.md
      - benchmarks.md
      - development.md
