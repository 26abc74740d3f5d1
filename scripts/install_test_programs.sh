#!/usr/bin/env bash
# Installs the programs that the tests drive and pip does not have, where they are missing.
set -euo pipefail
cd "$(dirname "$0")/.."

has() { command -v "$@" >/dev/null; }

if ! has chromium chromium-browser google-chrome; then
  if [ "$(id -u)" = 0 ] && has apt-get; then
    apt-get update -qq
    apt-get install -y -qq chromium
  else
    echo "Install Chromium, or tests/report/test_page.py will fail." >&2
  fi
fi

if ! has weed .venv-seaweedfs/bin/weed; then
  if has micromamba; then
    micromamba create -q -y -p "$PWD/.venv-seaweedfs" -c conda-forge seaweedfs
  else
    echo "Install micromamba or SeaweedFS, or the tests that need an S3 server will fail." >&2
  fi
fi
