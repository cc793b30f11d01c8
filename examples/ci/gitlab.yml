# Add to .gitlab-ci.yml. Set the variables ULPWATCH_SERVER, ULPWATCH_TOKEN (masked) and ULPWATCH_SOURCE
# (git+ and the address of your copy of the ulpwatch repository).
kernels:
  image: python:3.12
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  variables:
    # Enough history to find where a merge request left the default branch.
    GIT_DEPTH: "200"
  script:
    - pip install "$ULPWATCH_SOURCE#subdirectory=client"
    - ulpwatch run kernels.toml --gate new --junit ulpwatch.xml
  artifacts:
    when: always
    reports:
      junit: ulpwatch.xml
