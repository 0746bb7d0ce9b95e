/* What managed programs call: through P/Invoke, or as an addon of Node's. */
#include "../spin.h"
#include <time.h>

long native_cpu_ms(void) { return clock() / (CLOCKS_PER_SEC / 1000); }

FRAME void native_leaf(long count) { SPIN(count); }

FRAME long native_spin(long count)
{
	native_leaf(count);
	return count;
}

FRAME long native_call(long (*callback)(long), long count) { return callback(count) + 1; }

FRAME long native_nap(long microseconds) { return usleep(microseconds) + 1; }

FRAME long native_allocate(long size)
{
	void *volatile block = malloc(size);

	free(block);
	usleep(2000);
	return size;
}

/* Node-API is a stable ABI, so its headers are not needed. Outside Node nothing calls these. */
#define NAPI __attribute__((weak)) int
NAPI napi_get_cb_info(void *env, void *info, size_t *count, void **arguments, void **self, void **);
NAPI napi_get_value_int64(void *env, void *value, long *result);
NAPI napi_call_function(void *env, void *self, void *function, size_t, void **, void **result);
NAPI napi_create_function(void *env, const char *, size_t, void *code, void *, void **result);
NAPI napi_set_named_property(void *env, void *object, const char *name, void *value);

FRAME void *addon_forward(void *env, void *info)
{
	size_t count = 1;
	void *argument, *function;
	long number;

	napi_get_cb_info(env, info, &count, &argument, NULL, &function);
	napi_get_value_int64(env, argument, &number);
	((long (*)(long))function)(number);
	return NULL;
}

FRAME void *addon_call(void *env, void *info)
{
	size_t count = 1;
	void *callback, *self, *result;

	napi_get_cb_info(env, info, &count, &callback, &self, NULL);
	napi_call_function(env, self, callback, 0, NULL, &result);
	return result;
}

static void offer(void *env, void *exports, const char *name, void *code, void *data)
{
	void *function;

	napi_create_function(env, name, strlen(name), code, data, &function);
	napi_set_named_property(env, exports, name, function);
}

void *napi_register_module_v1(void *env, void *exports)
{
	offer(env, exports, "spin", addon_forward, native_spin);
	offer(env, exports, "nap", addon_forward, native_nap);
	offer(env, exports, "allocate", addon_forward, native_allocate);
	offer(env, exports, "call", addon_call, NULL);
	return exports;
}
