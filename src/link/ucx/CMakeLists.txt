target_sources(ddp_core PRIVATE
  address.c connection.c descriptors.c find.c hail.c headroom.c inbox.c library.c memory.c
  quarantine.c transfer.c tuning.c ucx_link.c ucx_log.c worker.c)
target_link_libraries(ddp_core PUBLIC ${CMAKE_DL_LIBS})
