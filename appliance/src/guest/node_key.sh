#!/bin/sh
# Written by oneburst, and run by ssh as the user. It succeeds if the host is a VM of this cluster, once the user has a
# key for those. Every VM has the same home, and so lets that key in.
set -eu

grep -qF -e " $1 # a node of oneburst" /etc/hosts
umask 077
mkdir -p ~/.ssh
cd ~/.ssh
is_ready() {
    [ -s id_oneburst.pub ] && grep -qsF -f id_oneburst.pub authorized_keys
}
if ! is_ready; then
    # mpirun starts many at once.
    exec 9>>.oneburst.lock
    flock --wait 20 9
    [ -s id_oneburst.pub ] || echo y | ssh-keygen -q -t ed25519 -N '' -C 'made by oneburst for ssh to nodes' -f id_oneburst >/dev/null
    # The file's last line may lack its end.
    is_ready || printf '\n%s\n' "$(cat id_oneburst.pub)" >>authorized_keys
fi
