/* The native links in the chains of perlchain.pl. Each becomes a sub there. */
#define PERL_NO_GET_CONTEXT
#include <EXTERN.h>
#include <perl.h>
#include <XSUB.h>

volatile unsigned long sink;

void native_spin(pTHX_ CV *cv)
{
	dXSARGS;
	for (int n = 0; n < 1000000; n++)
		sink += n;
	XSRETURN_EMPTY;
}

void native_relay(pTHX_ CV *cv)
{
	dXSARGS;
	SV *callback = ST(0);

	PUSHMARK(SP);
	call_sv(callback, G_VOID | G_DISCARD | G_EVAL);
	XSRETURN_EMPTY;
}

void native_allocate(pTHX_ CV *cv)
{
	dXSARGS;
	sink += (unsigned long)malloc(4 << 20);
	XSRETURN_EMPTY;
}
