# perlchain.pl LIBRARY SECONDS CASE...: runs each case for that much CPU time.
use strict;
use threads;
use DynaLoader;

my ($library, $seconds, @cases);

BEGIN {
    ($library, $seconds, @cases) = @ARGV;
    my $handle = DynaLoader::dl_load_file($library) or die DynaLoader::dl_error();
    DynaLoader::dl_install_xsub("main::$_", DynaLoader::dl_find_symbol($handle, $_))
      for qw(native_spin native_relay native_allocate);
}

sub spin {
    native_spin();    # the leaf
}

package Shop::Cart {
    use overload '+' => \&add, fallback => 1;
    sub add { main::spin(); 0 }

    sub total {
        for my $item (1) {
            eval { main::spin() };    # in a block
        }
    }
}

sub called_back { Shop::Cart->total }
sub calls       { native_relay(\&called_back) }
sub overloads   { bless({}, 'Shop::Cart') + 1 }
sub closures    { my $closure = sub { spin() }; $closure->() }
sub compare     { spin(); 0 }
sub sorts       { my @sorted = sort { compare() } 1, 2 }
sub compiles    { eval 'BEGIN { main::spin() } 1' or die }
sub deep        { $_[0] > 150 ? spin() : deep($_[0] + 1) }
sub allocate    { native_allocate() }
sub in_thread   { spin() for 1 .. 60 }
sub threaded    { threads->create(\&in_thread)->join }
sub forked      { fork ? wait : do { spin() for 1 .. 60; exec 'true' } }
sub block       { sysread STDIN, my $byte, 1 }
sub blocked     { block() }
sub waits       { my $thread = threads->create(\&blocked); block() }

# Each sub is freed, and the next can take its address.
my $made = 0;

sub fleeting {
    my $number = $made++ % 10;
    my $call = $number % 2 ? 'native_relay(\&spin)' : 'spin()';
    eval "#line 1 made$number.pl\nsub f$number { $call } f$number(); delete \$main::{f$number}" or die;
}

$| = 1;
print "ready\n";
for my $case (@cases) {
    my $end = (times)[0] + (times)[2] + $seconds;
    do { main->can($case)->() } while $case ne 'block' && (times)[0] + (times)[2] < $end;    # each case
}
