name: Set up
description: Python, pip's cache, and room for the frameworks
runs:
  using: composite
  steps:
    - name: Make room
      if: runner.environment == 'github-hosted'
      shell: bash
      run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
    - uses: actions/setup-python@v5
      with:
        python-version: "3.11"
        cache: pip
        cache-dependency-path: constraints/*.txt
