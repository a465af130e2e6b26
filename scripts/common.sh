# shellcheck shell=bash
# Shared by scripts/test and scripts/bench.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit 1

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Installs the Debian packages that are missing, without starting the servers among them.
install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or a relative. Install the equivalents of: $*" >&2
    return
  fi
  local package missing=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  echo "Installing ${missing[*]}" >&2
  local hook=/usr/sbin/policy-rc.d own_hook=false status=0
  if [[ ! -e $hook ]]; then
    printf '#!/bin/sh\nexit 101\n' | as_root install -m 755 /dev/stdin "$hook"
    own_hook=true
    # Left behind, it would keep every later package from starting its service.
    trap 'as_root rm -f /usr/sbin/policy-rc.d' EXIT
  fi
  {
    as_root apt-get update -qq &&
      as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
  } >&2 || status=$?
  if $own_hook; then
    as_root rm "$hook"
    trap - EXIT
  fi
  return "$status"
}

# Cargo builds as the user, and runs what it built as root: network namespaces and BPF need that.
cargo_running_as_root() {
  if ((EUID == 0)); then
    cargo "$@"
  else
    cargo --config "target.'cfg(unix)'.runner = ['sudo', '--preserve-env', 'env', 'PATH=$PATH']" "$@"
  fi
}
