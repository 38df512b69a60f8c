site_name: anchorlens
site_description: Where a language model's sense of being right comes from
use_directory_urls: false

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

nav:
  - Quick start: index.md
  - How do I…?: how-do-i.md
  - The method: method.md
  - Where the signal comes from: sources.md
  - Results on small models: results.md
  - Guides:
      - Use your own data: data.md
      - Choose a model and a prompt: models.md
      - Check grading and spans: grading.md
      - Read the controls: controls.md
      - Explore the report, and make figures for a paper: figures.md
      - Compare models and settings: comparing.md
      - Run your own intervention: interventions.md
      - Answer again, steer and sample: generation.md
      - Check long answers and statements: long-answers.md
      - Patch, trace and run other experiments: experiments.md
      - Find layers, heads and causes: circuits.md
      - Use the hooks in your own code: hooks.md
      - Detect wrong answers: detectors.md
      - Add an intervention, probe, claim or detector: extending.md
      - Run fast and at scale: scale.md
      - Use many GPUs: clusters.md
  - The course:
      - 1. What a probe is: notebooks/1-what-a-probe-is.ipynb
      - 2. One prompt: notebooks/2-one-prompt.ipynb
      - 3. The figures and their controls: notebooks/3-figures-and-controls.ipynb
      - 4. Sources: notebooks/4-sources.ipynb
      - 5. Finding the heads: notebooks/5-finding-the-heads.ipynb
      - 6. Your hooks and your data: notebooks/6-your-hooks-and-data.ipynb
  - Reference:
      - Glossary: glossary.md
      - Python: api.md
      - Commands: commands.md
      - The run folder: run-folder.md
      - Built-in data: builtin-data.md
      - Limits: limits.md
  - Contributing: contributing.md

extra_css: [assets/tables.css]

hooks: [scripts/command_reference.py, scripts/reference_titles.py]

plugins:
  - search:
      separator: '[\s\-,:()\[\]=]+|\.(?!\w)' # Study.patch stays one word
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
            show_object_full_path: true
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
