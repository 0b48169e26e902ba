#!/bin/sh
# For compose.yaml: a sample project in the working folder, an authority, and three invitations.
set -eu
[ -e federation.toml ] || fedkeel init .
[ -e "$FEDKEEL_STATE/authority.json" ] || fedkeel authority "$FEDKEEL_STATE"
for name in north south east; do
  [ -s "$name.txt" ] || fedkeel invite "$FEDKEEL_STATE" "$name" > "$name.txt"
done
