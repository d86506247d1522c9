#!/bin/bash
# PostgreSQL has its data and its log on two volumes. Their snapshots are taken under load, and recover in another deployment.
# shellcheck source=tests/guest/common.sh
source "$(dirname "$0")/common.sh"
export HAZEL_DIR=$dir PGHOST=/tmp
postgres=$(printf '%s\n' /usr/lib/postgresql/*/bin | tail -n 1)
cd /run
pg() { runuser -u postgres -- "$postgres/$1" "${@:2}"; }
sql() { pg psql -Atc "$1"; }
start_database() { pg pg_ctl start --silent --wait --timeout 600 -D "$mnt/data/pg" -l /tmp/postgres.log -o "-k /tmp -h ''"; }
has_transactions() { (($(sql 'select count(*) from pgbench_history') >= $1)); }

# mount_volume NAME [COMMAND...]: runs the command on the volume's device, and mounts that.
mount_volume() {
  local line device
  line=$(hazelctl attach "$1" | grep -m1 '^nvme connect')
  eval "$line"
  device=/dev/$(basename "$(dirname "$(grep -l "^Hazel $1 *$" /sys/class/nvme/*/model)")")n1
  await test -b "$device"
  (($# == 1)) || "${@:2}" "$device"
  mount --mkdir "$device" "$mnt/$1"
  chown postgres "$mnt/$1"
}

step "a database on two volumes"
hazelctl init "$dir" --size 1M --listen 127.0.0.1:4420
hazelctl backup /run/keys --passphrase-file <(echo a passphrase for the test)
start up
for volume in data log; do
  hazelctl volume create $volume --size 192M --detached
  mount_volume $volume mkfs.ext4 -q
done
pg initdb --no-sync --data-checksums --wal-segsize 1 --locale C -D "$mnt/data/pg" -X "$mnt/log/pg" >/dev/null
sync
start_database
pg pgbench --initialize --quiet

step "snapshots under pgbench"
pg pgbench --no-vacuum --client 4 --time 3600 >/run/pgbench.log 2>&1 &
load=$!
await has_transactions 100
hazelctl snapshot create data@first log@first
for volume in data log; do hazelctl archive push $volume@first /run/archive; done
sql checkpoint
committed=$(sql 'select count(*) from pgbench_history')
await has_transactions $((committed += 100))
hazelctl snapshot create data@second log@second
await has_transactions $(($(sql 'select count(*) from pgbench_history') + 20))
kill -0 $load
refuse grep -i 'error\|abort' /run/pgbench.log
for volume in data log; do hazelctl archive push $volume@second /run/archive | grep "differ from \"$volume@first\""; done

step "the deployment is lost"
pg pg_ctl stop --silent --mode immediate -D "$mnt/data/pg"
refuse wait $load
umount "$mnt/data" "$mnt/log"
nvme disconnect-all
stop up
rm -r "$dir" /tmp/postgres.log

step "another pulls them"
dir=/run/other HAZEL_DIR=/run/other
hazelctl init "$dir" --size 1M --listen 127.0.0.1:4420
start up
for volume in data log; do
  hazelctl archive pull /run/archive $volume@second $volume --detached --backup /run/keys \
    --passphrase-file <(echo a passphrase for the test)
  mount_volume $volume
done

step "the database recovers, with every transaction that was committed before"
rm "$mnt/data/pg/postmaster.pid"
start_database
grep 'redo done' /tmp/postgres.log
has_transactions "$committed"
[[ $(sql 'select (select sum(abalance) from pgbench_accounts) = sum(delta) and (select sum(bbalance) from pgbench_branches) = sum(delta) from pgbench_history') == t ]]
pg pg_amcheck --install-missing --heapallindexed --parent-check postgres
step passed
