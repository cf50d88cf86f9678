// Stands in for global_ptx.cuh.
#pragma once

inline Words<4> load_whole(const void* from) { return *(const Words<4>*)from; }

// It lands whole, but late and out of order.
inline void store_whole(bool wanted, void* to, Words<4> v) {
  if (wanted) in_flight.push_back([to = (Words<4>*)to, v] { *to = v; });
}

template <int WORDS, bool STREAMED = true>
Words<WORDS> load_global(bool wanted, const void* from) {
  return wanted ? *(const Words<WORDS>*)from : Words<WORDS>{};
}

inline unsigned load_global_half(bool wanted, const void* from) { return wanted ? *(const unsigned short*)from : 0; }

template <int WORDS>
void store_global(bool wanted, void* to, Words<WORDS> v) {
  if (wanted) *(Words<WORDS>*)to = v;
}

inline void prefetch(bool, const void*) {}
inline void settle(Words<4>&) {}
