site_name: ulpwatch
strict: true
# So that the built pages also work from a folder, with no server.
use_directory_urls: false

theme:
  name: readthedocs
  # The theme would fetch highlight.js from another host.
  highlightjs: false

extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - Start:
      - start/install.md
      - start/first-assertion.md
      - start/find-a-bug.md
      - start/triton-backward.md
      - start/check-a-model.md
      - start/audit-a-suite.md
      - start/concepts.md
  - Guides:
      - guides/read-a-failure.md
      - guides/own-reference.md
      - guides/quantised.md
      - guides/models.md
      - guides/files.md
      - guides/builds.md
      - guides/sweeps.md
      - guides/pytest.md
      - guides/ci.md
      - guides/regressions.md
      - guides/notifications.md
      - guides/import.md
      - guides/plugins.md
      - guides/gpu.md
      - guides/deploy.md
      - guides/access.md
      - guides/data.md
  - Reference:
      - reference/python.md
      - reference/reports.md
      - reference/suites.md
      - reference/ops.md
      - reference/rules.md
      - reference/backends.md
      - reference/commands.md
      - reference/files.md
      - reference/http.md
      - reference/sql.md
      - reference/settings.md
      - reference/limits.md
      - reference/ggml.md
      - reference/tensile.md
      - reference/tosa.md
  - Explanation:
      - explanation/tolerance.md
      - explanation/matrix-units.md
      - explanation/functions.md
      - explanation/models.md
      - explanation/diagnosis.md
      - explanation/history.md
      - explanation/security.md
      - explanation/reliability.md
      - explanation/evidence.md
      - explanation/performance.md
  - Contributing:
      - development.md
