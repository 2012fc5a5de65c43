target_sources(ddp_core PRIVATE card.c greeting.c input.c listeners.c output.c peer.c tcp_link.c)
