/* Chain.java's native methods. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <jni.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TELL = -1, SLEEP = -2, ALLOCATE = -3 };

__attribute__((noinline)) void burn(int steps)
{
	for (volatile int step = 0; step < steps; step++)
		;
}

__attribute__((noinline)) void allocate(void)
{
	void *volatile block = malloc(1 << 20);

	burn(1000000);
	free(block);
}

JNIEXPORT void Java_demo_Chain_spin(JNIEnv *env, jclass chain, jint steps)
{
	if (steps == TELL)
		(*env)->CallStaticVoidMethod(env, chain, (*env)->GetStaticMethodID(env, chain, "tell", "()V"));
	else if (steps == SLEEP)
		pause();
	else if (steps == ALLOCATE)
		allocate();
	else
		burn(steps);
}

JNIEXPORT void Java_demo_Chain_callBack(JNIEnv *env, jclass chain, jint steps)
{
	static jmethodID method;

	if (!method)
		method = (*env)->GetStaticMethodID(env, chain, "calledBack", "(I)V");
	(*env)->CallStaticVoidMethod(env, chain, method, steps);
}

struct row {
	const char *type, *field, *field_type;
	long is_static, offset;
	int *address;
};

static struct row *exported(const char *type, const char *field)
{
	struct row *row = *(struct row **)dlsym(RTLD_DEFAULT, "gHotSpotVMStructs");

	while (strcmp(row->type, type) || strcmp(row->field, field))
		row++;
	return row;
}

/* Changes this JVM's exported tables, as a later release might. The JVM does not use them. */
JNIEXPORT void Java_demo_Chain_pretend(JNIEnv *env, jclass chain, jstring argument)
{
	const char *change = (*env)->GetStringUTFChars(env, argument, NULL);

	*exported("Abstract_VM_Version", "_vm_major_version")->address = 99;
	if (!strcmp(change, "renamed"))
		exported("ConstMethod", "_name_index")->field = "_name";
	else if (!strcmp(change, "methods"))
		exported("ConstMethod", "_name_index")->offset += 2;
	else if (!strcmp(change, "code"))
		exported("CodeHeap", "_segmap")->offset = 0;
	else if (!strcmp(change, "interpreter"))
		exported("InterpreterCodelet", "_description")->offset = 8;
}
