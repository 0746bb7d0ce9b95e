/* A library that calls one of its functions as soon as it is loaded. */
__attribute__((noipa)) long t_plugged(long n) { return n + 1; }
__attribute__((noipa)) long t_early(long n) { return n + 2; }

__attribute__((constructor)) static void constructor(void)
{
	t_early(1);
	__asm__ volatile("");
}
