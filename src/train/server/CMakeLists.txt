target_sources(ddp_core PRIVATE
  address.c partition.c stream.c
  parameters.c server.c session.c summation.c
  courier.c dial.c enrolment.c errands.c link.c mates.c operations.c roster.c strategies.c)
