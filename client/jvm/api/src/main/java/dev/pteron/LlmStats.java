package dev.pteron;

import dev.pteron.internal.proto.Finished;
import java.util.Locale;

/**
 * One answer's figures, under ExecuTorch's keys. The times are this device's clock, so they include
 * the network. The rates are the server's own.
 */
final class LlmStats {
  private final long loadStartMillis;
  private final long loadEndMillis;
  private final long startMillis = System.currentTimeMillis();
  private final long startNanos = System.nanoTime();
  private long firstTokenMillis;

  LlmStats(long loadStartMillis, long loadEndMillis) {
    this.loadStartMillis = loadStartMillis;
    this.loadEndMillis = loadEndMillis;
  }

  void noteToken() {
    if (firstTokenMillis == 0) {
      firstTokenMillis = now();
    }
  }

  String toJson(Finished finished) {
    noteToken();
    int generated = finished.getGeneratedTokens();
    String reason = finished.getReason().name().replace("FINISH_REASON_", "");
    StringBuilder json = new StringBuilder("{");
    addRate(json, "prefill_token_per_sec", finished.getPromptTokens(), finished.getPrefillNanos());
    // The first token comes of the prefill.
    addRate(json, "decode_token_per_sec", generated - 1, finished.getDecodeNanos());
    add(json, "prompt_tokens", finished.getPromptTokens());
    add(json, "generated_tokens", generated);
    add(json, "context_tokens", finished.getContextTokens());
    add(json, "finish_reason", '"' + reason.toLowerCase(Locale.ROOT) + '"');
    add(json, "model_load_start_ms", loadStartMillis);
    add(json, "model_load_end_ms", loadEndMillis);
    add(json, "inference_start_ms", startMillis);
    add(json, "prompt_eval_end_ms", firstTokenMillis);
    add(json, "first_token_ms", firstTokenMillis);
    add(json, "inference_end_ms", now());
    return json.append("\"SCALING_FACTOR_UNITS_PER_SECOND\":1000}").toString();
  }

  /** It never goes back, even if the clock is set meanwhile. */
  private long now() {
    return startMillis + (System.nanoTime() - startNanos) / 1_000_000;
  }

  private static void addRate(StringBuilder json, String key, int tokens, long nanos) {
    if (tokens > 0 && nanos > 0) {
      add(json, key, tokens * 1e9 / (double) nanos);
    }
  }

  private static void add(StringBuilder json, String key, Object value) {
    json.append('"').append(key).append("\":").append(value).append(',');
  }
}
