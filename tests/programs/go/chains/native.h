enum job { SPIN, CALL_BACK, READ, ALLOCATE };

void c_outer(enum job job);
void c_start_thread(void);
void c_echo(void);
