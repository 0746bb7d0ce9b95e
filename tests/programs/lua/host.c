/* Runs two cases of chains.lua, each in a thread with its own VM. Usage: SCRIPT LIBRARY CASE CASE */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

void *luaL_newstate(void);
void luaL_openlibs(void *state);
int luaL_loadstring(void *state, const char *source);
int lua_pcall(void *state, int arguments, int results, int handler);

static char **words;

static void *run_script(void *name)
{
	char source[4096];
	void *state = luaL_newstate();

	snprintf(source, sizeof(source), "arg = {'%s', 0.5, '%s'} return loadfile('%s')()", words[2], (char *)name,
		 words[1]);
	luaL_openlibs(state);
	if (luaL_loadstring(state, source) || lua_pcall(state, 0, 0, 0))
		abort();
	return NULL;
}

static void wait_for_input(void)
{
	char byte;

	if (write(1, "ready\n", 6) < 0 || read(0, &byte, 1) < 0)
		abort();
}

int main(int count, char **arguments)
{
	pthread_t threads[2];

	words = arguments;
	wait_for_input();
	for (int n = 0; n < 2; n++)
		pthread_create(&threads[n], NULL, run_script, arguments[3 + n]);
	for (int n = 0; n < 2; n++)
		pthread_join(threads[n], NULL);
	wait_for_input();
	return 0;
}
