// Plants one defect of each kind, to show that its check can fail.
#pragma once

#include "caller.hpp"
#include "resources.hpp"

namespace soak {

// Returns how many gauges there are.
inline size_t plant_leaks() {
  auto all = gauges();
  auto sample = [&] {
    for (Gauge &gauge : all) gauge.samples.insert(gauge.samples.end(), 3, gauge.measure());
  };
  sample();
  const std::string memory = noise(20 * MiB, 1, 255);
  std::vector<ferry::Queue> queues(40);
  const ferry::Runtime runtime({"io_threads=10"});
  sample();
  for (const Gauge &gauge : all) gauge.check();
  return all.size();
}

// Throws unless each was found. It leaves the counts at zero.
inline void prove_the_checks() {
  findings.quiet = true;
  Random random(0);
  {
    Quarantine quarantine;
    char *start;
    {
      const std::string_view content = payload(random, 1000);
      Buffer buffer(random, quarantine, content);
      start = static_cast<char *>(buffer.spans[0].ptr);
      start[0] ^= 1;
      compare(buffer.content(), content, "planted");
    }
    start[0] = 1;
    Buffer overrun(random, quarantine, 1);
    static_cast<char *>(overrun.spans[0].ptr)[1] = 1;
  }
  Ledger ledger(3);
  ledger.accept(ledger.issue());
  {
    const ferry::Runtime runtime;
    const Open<ferry::Fs> fs({"planted"}, ferry::Fs(runtime, "mem://planted"));
    Caller caller(ledger, 0);
    caller.is_calm = true;
    Call call = caller.start(fs, "stat", ferry_fs_stat, fs.c(), "missing");
    Watched::find_older_than(0s);
    caller.finish(call);
    Ledger::complete(call.ticket, nullptr);
  }
  ledger.audit();
  const size_t leaks = plant_leaks();

  for (int kind = 0; kind < finding_kinds; ++kind) {
    if (findings.counts[kind].exchange(0) != (kind == growth ? leaks : 1)) {
      throw std::runtime_error(std::string("the check missed a planted defect: ") + Findings::names[kind]);
    }
  }
  for (Tally *tally : {&statuses, &accepted, &succeeded}) tally->clear();
  bytes_compared = 0;
  findings.quiet = false;
}

}  // namespace soak
