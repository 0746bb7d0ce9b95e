/* Prints where Perl's headers put what ebpfprof reads. */
#define PERL_NO_INLINE_FUNCTIONS
#include <EXTERN.h>
#include <perl.h>

#define TELL(name, type, field) printf(#name " %zu\n", offsetof(type, field))

int main(void)
{
	TELL(statement, PerlInterpreter, Icurcop);
	TELL(stack_info, PerlInterpreter, Icurstackinfo);
	printf("context_bytes %zu\n", sizeof(PERL_CONTEXT));
#if PERL_VERSION >= 36
	TELL(stash_aux, struct xpvhv_with_aux, xhv_aux);
#endif
	TELL(SI_CONTEXTS, PERL_SI, si_cxstack);
	TELL(SI_PREVIOUS, PERL_SI, si_prev);
	TELL(SI_LAST_INDEX, PERL_SI, si_cxix);
	TELL(CX_OLD_STATEMENT, PERL_CONTEXT, blk_oldcop);
	TELL(CX_RETURN_OP, PERL_CONTEXT, blk_sub.retop);
	TELL(CX_SUB, PERL_CONTEXT, blk_sub.cv);
	TELL(COP_LINE, COP, cop_line);
	TELL(COP_FILE, COP, cop_file);
	TELL(CV_STASH, XPVCV, xcv_stash);
	TELL(CV_START, XPVCV, xcv_start_u);
	TELL(CV_NAME, XPVCV, xcv_gv_u);
	TELL(CV_FLAGS, XPVCV, xcv_flags);
	TELL(AUX_NAME_COUNT, struct xpvhv_aux, xhv_name_count);
	TELL(SV_TYPE, SV, sv_flags);
	printf("SV_ARRAY %d\n", SVt_PVAV);
	printf("CV_IS_NAMED %d\nCX_SUB_TYPE %d\nCX_EVAL_TYPE %d\n", CVf_NAMED, CXt_SUB, CXt_EVAL);
}
