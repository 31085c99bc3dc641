# Tests a merge request in a sandbox. A merge request can change .gitlab-ci.yml, so keep this file in a
# project of its own, and name it under Settings > CI/CD > CI/CD configuration file.
test:
  image: python:3.12
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    # The runner's own checkout would leave the job's token in .git/config.
    GIT_STRATEGY: none
    # This repository, at a full commit hash.
    SANDBOXD_SOURCE: git+https://git.example.com/sandboxd.git@COMMIT
  before_script:
    - work=$(mktemp -d)
    - python3 -I -m venv "$work/venv"
    - '"$work/venv/bin/pip" install --quiet "$SANDBOXD_SOURCE"'
    - sandbox=$work/venv/bin/sandbox
    # The profile is written here, never taken from the checkout.
    - |
      cat > "$work/ci.toml" <<'END'
      extends = "worktree"

      [network]
      allow = ["packages.example.com"]

      [env]
      pass = ["CI", "PACKAGES_TOKEN"]
      END
    # A fetch by URL records no remote, and so no token.
    - git init --quiet "$work/checkout"
    - cd "$work/checkout"
    - git fetch --quiet --depth 1 --no-write-fetch-head "$CI_REPOSITORY_URL" "$CI_COMMIT_SHA"
    - git checkout --quiet "$CI_COMMIT_SHA"
  script:
    # One host and one secret, and then neither.
    - '"$sandbox" exec --profile "$work/ci.toml" -- make dependencies'
    - '"$sandbox" exec -e CI -- make test'
