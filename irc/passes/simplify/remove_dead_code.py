"""remove-dead-code: drops the nodes that no output needs, apart from the graph's inputs."""

from irc.passes.rewrite import Pass

remove_dead_code = Pass(
    "remove-dead-code", "Drop the nodes that no output needs.", lambda graph, _: graph.pruned()
)
