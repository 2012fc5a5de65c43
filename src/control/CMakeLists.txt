target_sources(ddp_core PRIVATE
  address.c admission.c agent_store.c ancestry.c connection.c dialer.c handout.c handshake.c hmac.c
  ip.c join.c launcher.c liveness.c lobby.c master.c meeting.c member.c network.c place.c porter.c
  root.c root_failure.c root_gather.c search.c socket.c store.c victim.c waiter.c wire.c)
