name: Regression check
description: A pull request's merge commit against its base, with the table in the job's summary
runs:
  using: composite
  steps:
    - shell: bash
      run: make regress BASE=HEAD^1 ARGS=--out=runs/regress
    - name: Summarise
      if: ${{ !cancelled() }}
      shell: bash
      run: cat runs/regress/changes.md >>"$GITHUB_STEP_SUMMARY" || echo "No verdict. See the log." >>"$GITHUB_STEP_SUMMARY"
    - uses: actions/upload-artifact@v4
      if: ${{ !cancelled() }}
      with:
        name: records-${{ github.job }}
        path: runs/regress
        overwrite: true
