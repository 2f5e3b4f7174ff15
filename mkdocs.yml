site_name: lmtheory
site_description: Exact Bayesian inference about prompts, in JAX.
strict: true
validation:
  anchors: warn
theme:
  custom_dir: docs/.theme
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]
extra_css: [site.css]
markdown_extensions:
  - admonition
  - attr_list
  - l2m4m:LaTeX2MathMLExtension # Formulas become MathML when the site is built, so a page needs no script from elsewhere.
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }
plugins:
  - search
  # The lessons have no formulas, so they need not fetch MathJax.
  - mkdocs-jupyter: { include: ["*.ipynb"], include_source: true, include_requirejs: false, custom_mathjax_url: "data:," }
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_attribute_values: false
            show_if_no_docstring: true
            show_labels: false
            show_signature_annotations: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Start: index.md
  - Gallery: gallery.md
  - Concepts: concepts.md
  - Coming from other tools: coming-from.md
  - Lessons:
      - Ambiguity: notebooks/ambiguity.ipynb
      - Chain of thought: notebooks/chain_of_thought.ipynb
      - Transformers: notebooks/transformers.ipynb
      - Grammars: notebooks/grammars.ipynb
      - Regression: notebooks/regression.ipynb
      - Theorems: notebooks/theorems.ipynb
      - One long text: notebooks/markov_text.ipynb
      - Real prompts: notebooks/real_prompts.ipynb
  - How to:
      - how-to/own-model.md
      - how-to/real-model.md
      - how-to/order-and-switch.md
      - how-to/diversity-sweep.md
      - how-to/grid-to-figure.md
      - how-to/phases.md
      - how-to/induction-circuit.md
      - how-to/belief-probing.md
      - how-to/factors-or-joint.md
      - how-to/hierarchy.md
      - how-to/regression-threshold.md
      - how-to/context-or-weights.md
      - how-to/suppressed-task.md
      - how-to/coin-prior.md
      - how-to/steps-or-answers.md
      - how-to/own-reasoning-task.md
      - how-to/new-family.md
      - how-to/bandit.md
  - Manual:
      - languages.md
      - inference.md
      - grammars.md
      - factors.md
      - few-shot.md
      - paths.md
      - reasoning.md
      - transformers.md
      - studies.md
      - beliefs.md
      - sweeps.md
      - interventions.md
      - regression.md
      - classification.md
      - pretrained.md
      - markov.md
      - extending.md
      - scale.md
      - report.md
      - files.md
  - Theory:
      - theory.md
      - conjectures.md
      - bounds.md
      - errata.md
  - Reference:
      - Languages: reference/languages.md
      - Families of tasks: reference/families.md
      - Grammars: reference/grammars.md
      - Predictors and evaluation: reference/predictors.md
      - Files and devices: reference/files.md
      - lt.extend: reference/extend.md
      - lt.zoo: reference/zoo.md
      - lt.paths: reference/paths.md
      - lt.nn: reference/nn.md
      - lt.regression: reference/regression.md
      - lt.classification: reference/classification.md
      - lt.markov: reference/markov.md
      - lt.theory: reference/theory.md
      - lt.pretrained: reference/pretrained.md
      - lt.experiments: reference/experiments.md
      - lt.plot: reference/plot.md
      - lt.testing: reference/testing.md
  - The project:
      - performance.md
      - architecture.md
      - changelog.md
