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

/* Changes the version number in this JVM's exported tables. */
JNIEXPORT void Java_demo_Chain_claimVersion(JNIEnv *env, jclass chain, jint version)
{
	struct row {
		const char *type, *field, *field_type;
		long is_static, offset;
		int *address;
	} *row = *(struct row **)dlsym(RTLD_DEFAULT, "gHotSpotVMStructs");

	while (strcmp(row->field, "_vm_major_version"))
		row++;
	*row->address = version;
}
