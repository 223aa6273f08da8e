"""The servers that can be patched. To support another, add its `Host` here."""

from qmlx_plugins.hosts import mlx_lm, rapid_mlx

HOSTS = {host.name: host for host in (mlx_lm.HOST, rapid_mlx.HOST)}
PROGRAMS = {program: host for host in HOSTS.values() for program in host.programs}
