site_name: anchorlens
site_description: Where a language model's sense of being right comes from
use_directory_urls: false

theme:
  name: material
  font: false
  features: [navigation.sections, toc.integrate, content.code.copy]

nav:
  - Quick start: index.md
  - How do I…?: how-do-i.md
  - Understand:
      - The method: method.md
      - Where the signal comes from: sources.md
      - Results on small models: results.md
  - Set up a study:
      - Use your own data: data.md
      - Choose a model and a prompt: models.md
      - Check and correct labels: grading.md
      - Run fast and at scale: scale.md
      - Use many GPUs: clusters.md
  - Read it:
      - Know whether to believe a figure: controls.md
      - Reports and figures: figures.md
      - Compare models and settings: comparing.md
  - Experiment:
      - Run your own intervention: interventions.md
      - Patch activations: experiments.md
      - Find layers, heads and causes: circuits.md
      - Answer again, steer and sample: generation.md
      - Use the hooks in your own code: hooks.md
  - Catch hallucinations:
      - Detect wrong answers, and abstain: detectors.md
      - Check long answers and statements: long-answers.md
  - The course:
      - How to take it: course.md
      - 1. What a probe is: notebooks/1-what-a-probe-is.ipynb
      - 2. One prompt: notebooks/2-one-prompt.ipynb
      - 3. The figures and their controls: notebooks/3-figures-and-controls.ipynb
      - 4. Sources: notebooks/4-sources.ipynb
      - 5. Finding the heads: notebooks/5-finding-the-heads.ipynb
      - 6. Your hooks and your data: notebooks/6-your-hooks-and-data.ipynb
      - 7. Abstaining and steering: notebooks/7-abstaining-and-steering.ipynb
      - 8. Long answers: notebooks/8-long-answers.ipynb
  - Reference:
      - Glossary: glossary.md
      - Python: api.md
      - Commands: commands.md
      - The run folder: run-folder.md
      - Built-in data: builtin-data.md
      - Limits: limits.md
  - Build on it:
      - Extending: extending.md
      - Contributing: contributing.md

extra_css: [assets/manual.css]

extra:
  polyfills: [assets/iframe-worker.js] # or the plugin `offline` would load it from the network

hooks: [scripts/command_reference.py, scripts/reference_titles.py, scripts/lesson_links.py]

plugins:
  - search:
      separator: '[\s\-,:()\[\]=]+|\.(?!\w)' # Study.patch stays one word
  - offline
  - mkdocs-jupyter:
      include: ["*.ipynb"]
      include_requirejs: false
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
            line_length: 88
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
