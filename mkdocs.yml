site_name: anchorlens
site_description: Where a language model's sense of being right comes from
use_directory_urls: false

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

nav:
  - Quick start: index.md
  - The method: method.md
  - Where the signal comes from: sources.md
  - Results on small models: results.md
  - How to:
      - Use your own data: data.md
      - Choose a model and a prompt: models.md
      - Check grading and spans: grading.md
      - Read the controls: controls.md
      - Run your own intervention: interventions.md
      - Patch, trace and run other experiments: experiments.md
      - Find layers, heads and causes: circuits.md
      - Use the hooks in your own code: hooks.md
      - Detect wrong answers: detectors.md
      - Add an intervention, probe, claim or detector: extending.md
      - Run fast and at scale: scale.md
  - Notebooks:
      - 1. One prompt: notebooks/1-one-prompt.ipynb
      - 2. The figures and their controls: notebooks/2-figures-and-controls.ipynb
      - 3. Your own analysis: notebooks/3-your-own-analysis.ipynb
      - 4. Your data and a detector: notebooks/4-your-data-and-a-detector.ipynb
  - Reference:
      - Python: api.md
      - Commands: commands.md
      - The run folder: run-folder.md
      - Built-in data: builtin-data.md
      - Limits: limits.md
  - Contributing: contributing.md

extra_css: [assets/tables.css]

hooks: [scripts/command_reference.py]

plugins:
  - search
  - mkdocs-jupyter:
      include: ["*.ipynb"]
      include_source: true
      custom_mathjax_url: "data:,"
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            separate_signature: true
            members_order: source
            filters: ["!^_"]

markdown_extensions:
  - tables
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences

validation:
  anchors: warn
  omitted_files: warn
