#!/bin/sh
# Mach Studio in one file. Running it unpacks the engine for this user, puts an icon in the applications menu,
# and starts Studio. To uninstall, delete the `app` and the `entry` named below.
set -eu

case ${XDG_DATA_HOME-} in
/*) data=$XDG_DATA_HOME ;;
*) data=$HOME/.local/share ;;
esac
app=$data/mach/app
entry=$data/applications/mach-studio.desktop
digest=@DIGEST@

# Started from a file manager, it has no terminal to complain in.
fail() {
    echo "$1" >&2
    [ -t 2 ] || notify-send "Mach Studio" "$1" 2>/dev/null || true
    exit 1
}

archive() { tail -n "+@FIRST_LINE@" "$0"; }

if [ "$(cat "$app/digest" 2>/dev/null)" != "$digest" ]; then
    [ "$(archive | cksum | tr ' ' -)" = "$digest" ] || fail "$0 is damaged or cut short; download it again"
    mkdir -p "$data/mach"
    fresh=$(mktemp -d "$app.XXXXXX")
    trap 'rm -rf "$fresh"' EXIT
    archive | tar -xzf - -C "$fresh" --no-same-owner || fail "cannot unpack into $data/mach; is the disk full?"

    # A build that cannot run here must not replace one that can.
    said=$("$fresh/bin/mach" --version 2>&1) || fail "this build of Mach cannot run on this system: $said"
    echo "$digest" >"$fresh/digest"
    rm -rf "$app"
    mv "$fresh" "$app"
fi

# Exec is unescaped twice: as a string, and then as a command line.
command=$(printf '%s\n' "$app/bin/mach" | sed 's/[\\"`$]/\\&/g; s/\\/\\\\/g; s/%/%%/g')
icon=$(printf '%s\n' "$app/share/mach/icon.svg" | sed 's/\\/\\\\/g')
mkdir -p "$data/applications"
{
    grep -v -e ^Exec= -e ^Icon= "$app/share/mach/mach-studio.desktop"
    printf 'Exec="%s" studio\nIcon=%s\n' "$command" "$icon"
} >"$entry"

exec "$app/bin/mach" studio "$@"
