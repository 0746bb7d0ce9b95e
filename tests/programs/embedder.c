/* A server with an interpreter built in. One thread runs a script, and another does not. */
#include <pthread.h>
#include <stdio.h>

__attribute__((noinline)) void spin(void)
{
	for (;;)
		__asm__ volatile("");
}

__attribute__((noinline)) void lua_pcallk(void)
{
	spin();
}

__attribute__((noinline)) void *collect_garbage(void *unused)
{
	spin();
	return unused;
}

int main(void)
{
	pthread_t thread;

	pthread_create(&thread, NULL, collect_garbage, NULL);
	puts("ready");
	fflush(stdout);
	lua_pcallk();
}
