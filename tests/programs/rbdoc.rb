# rbdoc.rb FOLDER ROUNDS [STACKPROF_OUTPUT]: RDoc writes HTML for part of the standard library.

require "rdoc/rdoc"

def document
  sources = %w[optparse.rb fileutils.rb].map { |name| File.join(RbConfig::CONFIG["rubylibdir"], name) }
  Integer(ARGV[1]).times do
    RDoc::RDoc.new.document(["--quiet", "--force-output", "--force-update", "--op", ARGV[0], *sources])
    FileUtils.rm_rf(ARGV[0])
  end
end

puts "ready"
$stdout.flush
$stdin.read(1)
$stdout = $stderr = File.open(File::NULL, "w") # it reports each broken link
if ARGV[2]
  require "json"
  require "stackprof"
  GC.disable # stackprof counts it apart from the method that has started it
  profile = StackProf.run(mode: :cpu, interval: 1000) { document }
  File.write(ARGV[2], JSON.generate(profile[:frames].values.map { |each| each.values_at(:name, :samples) }))
else
  document
end
