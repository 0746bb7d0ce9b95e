/* Prints where the headers of CPython 3.8 to 3.12 put what ebpfprof reads. */
#define Py_BUILD_CORE 1
#include <Python.h>
#include <frameobject.h>
#include <internal/pycore_pystate.h>
#include <stddef.h>
#if PY_MINOR_VERSION >= 9
#include <internal/pycore_interp.h>
#endif
#if PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#endif

#define TELL(name, type, field) printf(#name " %zu\n", offsetof(type, field))

int main(void)
{
	TELL(first_interpreter, _PyRuntimeState, interpreters.head);
	TELL(interpreter_next, PyInterpreterState, next);
	TELL(thread_next, PyThreadState, next);
	TELL(thread_id, PyThreadState, thread_id);
	TELL(code_name, PyCodeObject, co_name);
	TELL(code_file, PyCodeObject, co_filename);
	TELL(code_first_line, PyCodeObject, co_firstlineno);
	TELL(string_length, PyASCIIObject, length);
	TELL(string_hash, PyASCIIObject, hash);
	TELL(bytes_length, PyVarObject, ob_size);
	TELL(bytes_bytes, PyBytesObject, ob_sval);
	printf("string_bytes %zu\n", sizeof(PyASCIIObject));
#if PY_MINOR_VERSION >= 10
	TELL(code_lines, PyCodeObject, co_linetable);
#else
	TELL(code_lines, PyCodeObject, co_lnotab);
#endif
#if PY_MINOR_VERSION >= 11
	TELL(interpreter_threads, PyInterpreterState, threads.head);
	TELL(thread_frame, PyThreadState, cframe);
	TELL(cframe_frame, _PyCFrame, current_frame);
	TELL(frame_previous, _PyInterpreterFrame, previous);
	TELL(frame_code, _PyInterpreterFrame, f_code);
	TELL(frame_locals, _PyInterpreterFrame, localsplus);
	TELL(frame_instruction, _PyInterpreterFrame, prev_instr);
	TELL(code_full_name, PyCodeObject, co_qualname);
	TELL(code_instructions, PyCodeObject, co_code_adaptive);
#else
	TELL(interpreter_threads, PyInterpreterState, tstate_head);
	TELL(thread_frame, PyThreadState, frame);
	TELL(frame_previous, PyFrameObject, f_back);
	TELL(frame_code, PyFrameObject, f_code);
	TELL(frame_locals, PyFrameObject, f_localsplus);
	TELL(frame_instruction, PyFrameObject, f_lasti);
#endif
#if PY_MINOR_VERSION >= 12
	TELL(frame_owner, _PyInterpreterFrame, owner);
	TELL(gil, PyInterpreterState, ceval.gil);
#else
	TELL(gil, _PyRuntimeState, ceval.gil);
#endif
}
