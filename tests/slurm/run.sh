#!/bin/bash
# Start a SLURM of one node, and run wall_time.py on it. Takes about six minutes.
#
# Needs root, slurmctld, slurmd, slurm-client and munge, and a python on PATH (or in $PYTHON) that
# has sgdsweep with its extra `slurm`. Everything runs in a network namespace that has only loopback,
# with its own key and configuration, so a SLURM that the machine already has is never contacted.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
PATH=$PATH:/usr/sbin:/sbin

if [[ ${1-} != --isolated ]]; then
    for program in unshare ip mungekey munged slurmctld slurmd sbatch; do
        command -v $program >/dev/null || { echo "$program is not installed" >&2; exit 2; }
    done
    ((EUID == 0)) || { echo "slurmd and the network namespace need root" >&2; exit 2; }
    exec unshare --net bash "$0" --isolated
fi
ip link set lo up
# SLURM resolves addresses with AI_ADDRCONFIG, for which 127.0.0.1 alone does not count as IPv4.
ip address add 127.0.0.2/8 dev lo

state=$(mktemp -d)
chmod 755 "$state" # munged wants its socket within everyone's reach
export SLURM_CONF=$state/slurm.conf
daemons=()

within() { # seconds, then a command to repeat until it succeeds
    local deadline=$((SECONDS + $1))
    until "${@:2}" 2>/dev/null; do
        ((SECONDS < deadline)) || return 1
        sleep 0.5
    done
}
node_is_idle() { [[ $(sinfo --noheader --format=%T) == idle ]]; }
queue_is_empty() { [[ -z $(squeue --noheader) ]]; }

finish() {
    local status=$?
    set +e
    if ((${#daemons[@]} == 3)); then # jobs would outlive their daemons
        timeout 10 scancel --partition=test && within 20 queue_is_empty
    fi
    kill "${daemons[@]}" 2>/dev/null
    wait
    ((status == 0)) || tail -n 20 "$state"/*.log "$state"/slurm-*.out >&2
    rm -rf "$state"
}
trap finish EXIT
trap 'exit 130' INT TERM

# One core, so that jobs run one after another.
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge.socket
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
MailProg=/bin/true
KillWait=5
NodeName=node NodeAddr=127.0.0.1 CPUs=1 RealMemory=4000
PartitionName=test Nodes=node Default=YES State=UP
END
mkdir "$state/controller" "$state/node"
cd "$state"

mungekey --create --keyfile="$state/munge.key"
munged --foreground --key-file="$state/munge.key" --socket="$state/munge.socket" \
    --pid-file="$state/munged.pid" --seed-file="$state/munged.seed" &>munged.log &
daemons+=($!)
within 10 test -S munge.socket
slurmctld -D &>slurmctld.log &
daemons+=($!)
slurmd -D -N node &>slurmd.log &
daemons+=($!)
within 30 node_is_idle

cd "$OLDPWD"
HOME=$state timeout --foreground --kill-after=20 900 "${PYTHON:-python}" "$here/wall_time.py" "$state"
