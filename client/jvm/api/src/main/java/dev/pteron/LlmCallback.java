package dev.pteron;

/** Takes an {@link LlmModule}'s answer as it comes, on the thread that asked for it. */
public interface LlmCallback {
  /** Takes the next piece of text, which is never empty and never splits a character. */
  void onResult(String result);

  /**
   * Takes the figures of an answer that has ended.
   *
   * @param stats a JSON object with ExecuTorch's keys, such as {@code generated_tokens}
   */
  default void onStats(String stats) {}

  /**
   * Hears of a failure, just before the call throws it as a {@link PteronException}.
   *
   * @param errorCode the nearest of ExecuTorch's codes, such as 0x12 for an invalid argument
   */
  default void onError(int errorCode, String message) {}
}
