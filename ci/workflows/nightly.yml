# The nightly job, for a runner of your own: hosted ones differ from night to night. Copy it to .github/workflows.
# The history is kept on the branch `benchmarks`, so accept a slowdown in the file there.
name: nightly
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
permissions:
  contents: write
concurrency:
  group: nightly
jobs:
  nightly:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 480
    steps:
      - uses: actions/checkout@v4
      - name: Fetch the history
        run: |
          git worktree prune
          git ls-remote --exit-code --heads origin benchmarks || git push origin HEAD:refs/heads/benchmarks
          git fetch origin benchmarks
          git worktree add --detach build/benchmarks FETCH_HEAD
      - run: LOCKSTEP_BUILD=$HOME/.cache/lockstep/nightly-build ci/nightly --history build/benchmarks/results/history.csv
      - name: Keep the history
        if: ${{ !cancelled() }}
        working-directory: build/benchmarks
        run: |
          git add results/history.csv
          git -c user.name=nightly -c user.email=nightly@localhost commit -m "Add a night to the history"
          git push origin HEAD:refs/heads/benchmarks
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: nightly
          path: build/nightly
