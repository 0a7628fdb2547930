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
  - How to:
      - Prepare the files: input.md
      - Run a study: running.md
      - Fit a regression: regression.md
      - Analyse survival: survival.md
      - Build a prediction model: prediction.md
      - Pay the sites: rewards.md
      - Check fairness: fairness.md
      - Join columns across parties: vertical.md
      - Run across organisations: deployment.md
  - Explanation:
      - How data is valued: valuation.md
      - Privacy: privacy.md
      - Performance: performance.md
      - Other methods: other-methods.md
  - Reference:
      - Commands: reference/commands.md
      - Options: reference/options.md
      - Python: reference/python.md
      - Methods: reference/methods.md
      - Combinations: reference/combinations.md
      - Words in files: reference/words.md
      - File formats: reference/formats.md
      - A site's policy: reference/policy.md
      - What leaves a site: reference/what-leaves.md
