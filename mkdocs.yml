site_name: jtrain
site_description: "Pure training transformations for JAX. One batch, any split: the same step."
strict: true
use_directory_urls: false
exclude_docs: "/site.py\n__pycache__/"
hooks: [docs/site.py]
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions: [pymdownx.superfences, {pymdownx.highlight: {noclasses: true}}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            docstring_section_style: list
            members_order: source
            filters: ["!^_"]
nav:
  - Home: index.md
  - Guides:
      - fit.md
      - microbatch.md
      - libraries.md
      - training.md
      - integrations.md
      - pytorch.md
      - recipes.md
      - finetuning.md
      - data.md
      - sharding.md
      - hosts.md
      - checkpoints.md
      - divergence.md
  - Understanding it:
      - how-it-works.md
      - limits.md
      - speed.md
      - glossary.md
  - The parts:
      - batch-norm.md
      - optimizers.md
      - embeddings.md
      - watching.md
      - numerics.md
      - originals.md
  - Reference:
      - api.md
      - reference.md
      - architecture.md
      - CHANGELOG.md
