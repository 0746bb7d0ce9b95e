/* shop [input|slow|disk]: the program in the manual's examples. With no argument, it never ends. */
#include "spin.h"
#include <fcntl.h>
#include <pthread.h>

const char *SSL_alert_type_string(int value);

static void *volatile baskets[16], *volatile history;
static int is_slow;

FRAME void parse(void) { SPIN(3000000); }
FRAME void validate(void) { SPIN(9000000); }
FRAME void await_request(void) { usleep(100); }

FRAME void parse_request(unsigned number)
{
	free(baskets[number % 16]);
	baskets[number % 16] = malloc(1 << 20);
	SSL_alert_type_string(0);
	parse();
	if (is_slow)
		validate();
}

FRAME void *serve(void *unused)
{
	pthread_setname_np(pthread_self(), "worker");
	history = malloc(1 << 20);
	say_ready();
	for (unsigned number = 0;; number++) {
		await_request();
		history = realloc(history, 1 << 20); /* a heap profile sets this block apart */
		parse_request(number);
	}
}

FRAME int write_disk(void)
{
	static char block[1 << 16] __attribute__((aligned(4096)));
	char path[] = "/var/tmp/shop-XXXXXX"; /* /tmp may be memory */
	int file = mkostemp(path, O_DIRECT | O_SYNC);

	unlink(path);
	for (int round = 0; round < 20; round++)
		if (write(file, block, sizeof(block)) < 0)
			return 1;
	return 0;
}

int main(int argc, char **argv)
{
	pthread_t worker;

	if (argc > 1) {
		CASE("disk") return write_disk();
		CASE("slow") is_slow = 1;
		exit_after_ms(150);
	}
	pthread_create(&worker, NULL, serve, NULL);
	pthread_join(worker, NULL);
}
