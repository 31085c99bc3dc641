# Tests a pull request in a sandbox. Copy it to .github/workflows/.
name: test
on: pull_request

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    defaults:
      run:
        shell: sandbox exec --script {0}
    steps:
      # Name this repository and a full commit hash. `uses: ./` would run the pull request's code unconfined.
      - uses: OWNER/sandboxd@COMMIT
        with:
          # The profile is written here, never taken from the checkout.
          profile: |
            extends = "worktree"

            [network]
            allow = ["packages.example.com"]

            [env]
            pass = ["PACKAGES_TOKEN"]

      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - name: Fetch dependencies, with one host and one secret
        shell: sandbox exec --profile ~/.config/sandboxd/ci.toml --script {0}
        env:
          PACKAGES_TOKEN: ${{ secrets.PACKAGES_TOKEN }}
        run: make dependencies

      - name: Test, with no network and no secret
        run: make test
