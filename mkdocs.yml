site_name: fedmerit
site_description: Fair federated learning, from spreadsheets to payouts
site_dir: build/manual
use_directory_urls: false
theme:
  name: readthedocs
  # That would load a script from elsewhere, and the manual must open inside a hospital's network.
  highlightjs: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_source: false
            show_root_heading: true
            show_root_toc_entry: true
            heading_level: 3
            # Arguments are described only where their names do not say enough.
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
markdown_extensions:
  - toc: {permalink: true}
extra_css: [tables.css]
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Worked examples:
      - A clinical prediction study: example-clinical.md
      - A multi-centre analysis: example-multicentre.md
      - A banks' consortium: example-banks.md
      - Reproducing the paper: reproduction.md
  - How to:
      - Work in a browser: app.md
      - Fit a regression: regression.md
      - Analyse survival: survival.md
      - Grow boosted trees: trees.md
      - Validate a model: validation.md
      - Predict and export: deploying-a-model.md
      - Pay the sites: rewards.md
      - Audit and improve fairness: fairness.md
      - Train on non-IID sites: algorithms.md
      - Join columns across parties: vertical.md
      - Train among peers: peers.md
      - Bring your own model: own-models.md
      - Run across organisations: deployment.md
      - Approve a study: approval.md
      - Add and remove members: members.md
      - Add a model, measure or rule: extending.md
  - Explanation:
      - Terms: terms.md
      - How data is valued: valuation.md
      - Choosing a measure: choosing.md
      - What leaves a site: what-leaves.md
      - Privacy: privacy.md
      - Performance: performance.md
      - Architecture: architecture.md
  - Reference:
      - Options: options.md
      - Python: python.md
      - Methods: methods.md
      - Measures: measures.md
      - Input files: input.md
      - The run folder: run-folder.md
      - Combinations: combinations.md
      - Platforms: platforms.md
