/* A libddp from before every other function. */
int ddp_version(void);

int ddp_version(void) { return 9003; }
