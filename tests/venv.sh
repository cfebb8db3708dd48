# Sourced from the repository's root. Puts the packages of tests/requirements.txt on PATH, installing them if need be.

# Named by what it holds, so that checkouts with different pins do not undo each other.
venv=${XDG_CACHE_HOME:-$HOME/.cache}/quire/venv-$({ python3 --version && cat tests/requirements.txt; } | cksum | cut -d' ' -f1)

if [[ ! -f $venv/complete ]]; then
    if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "The tests need Python 3.11 or later as python3." >&2
        exit 1
    fi
    python3 -m venv --clear "$venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check --no-deps -r tests/requirements.txt
    touch "$venv/complete"
fi
export PATH=$venv/bin:$PATH
