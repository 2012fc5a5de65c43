target_sources(ddp_core PRIVATE
  address.c admission.c ancestry.c connection.c join.c launcher.c lobby.c meeting.c member.c root.c
  search.c socket.c store.c waiter.c wire.c)
