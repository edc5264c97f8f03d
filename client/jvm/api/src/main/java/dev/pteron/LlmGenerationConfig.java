package dev.pteron;

import static java.util.Objects.requireNonNull;

import dev.pteron.internal.proto.GenerateOptions;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import org.jspecify.annotations.Nullable;

/** How an {@link LlmModule} chooses tokens, and when it stops. */
public final class LlmGenerationConfig {
  static final int NO_LIMIT = -1;
  static final float MODULES_TEMPERATURE = -1;

  private final boolean echo;
  private final int maxNewTokens;
  private final int seqLen;
  private final float temperature;
  private final int numBos;
  private final int numEos;
  private final int topK;
  private final float topP;
  private final @Nullable Long seed;
  private final List<String> stopStrings;

  private LlmGenerationConfig(Builder builder) {
    echo = builder.echo;
    maxNewTokens = builder.maxNewTokens;
    seqLen = builder.seqLen;
    temperature = builder.temperature;
    numBos = builder.numBos;
    numEos = builder.numEos;
    topK = builder.topK;
    topP = builder.topP;
    seed = builder.seed;
    stopStrings = Collections.unmodifiableList(builder.stopStrings);
  }

  /** Begins with the defaults. */
  public static Builder create() {
    return new Builder();
  }

  /** Returns what {@link Builder#echo} set. */
  public boolean isEcho() {
    return echo;
  }

  /** Returns what {@link Builder#maxNewTokens} set. */
  public int getMaxNewTokens() {
    return maxNewTokens;
  }

  /** Returns what {@link Builder#seqLen} set. */
  public int getSeqLen() {
    return seqLen;
  }

  /** Returns what {@link Builder#temperature} set. */
  public float getTemperature() {
    return temperature;
  }

  /** Returns what {@link Builder#numBos} set. */
  public int getNumBos() {
    return numBos;
  }

  /** Returns what {@link Builder#numEos} set. */
  public int getNumEos() {
    return numEos;
  }

  /** Returns what {@link Builder#topK} set. */
  public int getTopK() {
    return topK;
  }

  /** Returns what {@link Builder#topP} set. */
  public float getTopP() {
    return topP;
  }

  /** Returns what {@link Builder#seed} set. */
  public @Nullable Long getSeed() {
    return seed;
  }

  /** Returns what {@link Builder#stopStrings} set. */
  public List<String> getStopStrings() {
    return stopStrings;
  }

  GenerateOptions.Builder toOptions(float moduleTemperature, int contextTokens) {
    GenerateOptions.Builder options =
        GenerateOptions.newBuilder()
            .setEcho(echo)
            .setTemperature(temperature < 0 ? moduleTemperature : temperature)
            .setTopK(topK)
            .setTopP(topP)
            .addAllStopStrings(stopStrings);
    if (maxNewTokens != NO_LIMIT) {
      options.setMaxNewTokens(maxNewTokens);
    }
    if (seqLen != NO_LIMIT) {
      options.setMaxContextTokens((int) Math.min((long) contextTokens + seqLen, Integer.MAX_VALUE));
    }
    if (seed != null) {
      options.setSeed(seed);
    }
    return options;
  }

  static int count(String setting, int value) {
    if (value < 0) {
      throw new IllegalArgumentException(setting + " can't be negative, as " + value + " is");
    }
    return value;
  }

  /** The settings of an {@link LlmGenerationConfig}. */
  public static final class Builder {
    private boolean echo = true;
    private int maxNewTokens = NO_LIMIT;
    private int seqLen = NO_LIMIT;
    private float temperature = MODULES_TEMPERATURE;
    private int numBos;
    private int numEos;
    private int topK;
    private float topP = 0.9f;
    private @Nullable Long seed;
    private List<String> stopStrings = Collections.emptyList();

    private Builder() {}

    /** Sets whether the prompt is the first result. The default is true. A chat never echoes. */
    public Builder echo(boolean echo) {
      this.echo = echo;
      return this;
    }

    /** Sets the most tokens in an answer. The default, -1, is no limit. */
    public Builder maxNewTokens(int maxNewTokens) {
      this.maxNewTokens = limit("maxNewTokens", maxNewTokens);
      return this;
    }

    /**
     * Sets the most tokens that one call's prompt and answer may have together. The default, -1, is
     * as many as the model's context has room for.
     */
    public Builder seqLen(int seqLen) {
      this.seqLen = limit("seqLen", seqLen);
      return this;
    }

    /**
     * Sets how freely tokens are drawn. 0 takes the likeliest. The default, -1, or any other
     * negative one means the module's.
     */
    public Builder temperature(float temperature) {
      this.temperature = temperature;
      return this;
    }

    /**
     * Sets how many beginning-of-sequence tokens go before the prompt. With the default, 0, only
     * those of {@link LlmModuleConfig.Builder#numBos} do. A chat's template adds its own instead.
     */
    public Builder numBos(int numBos) {
      this.numBos = count("numBos", numBos);
      return this;
    }

    /** Sets how many end-of-sequence tokens go after a prompt that is no chat. The default is 0. */
    public Builder numEos(int numEos) {
      this.numEos = count("numEos", numEos);
      return this;
    }

    /** Draws from only this many of the likeliest tokens. The default, 0, is all. */
    public Builder topK(int topK) {
      this.topK = count("topK", topK);
      return this;
    }

    /**
     * Draws from only the likeliest tokens that together have this probability. The default is 0.9,
     * which ExecuTorch always uses.
     */
    public Builder topP(float topP) {
      this.topP = topP;
      return this;
    }

    /** Fixes the random draws. By default they differ each time. */
    public Builder seed(long seed) {
      this.seed = seed;
      return this;
    }

    /** Ends an answer before the first of these, which is left out. */
    public Builder stopStrings(String... stopStrings) {
      List<String> copy = new ArrayList<>();
      for (String stop : stopStrings) {
        copy.add(requireNonNull(stop));
      }
      this.stopStrings = copy;
      return this;
    }

    /** Makes the settings, which are immutable. */
    public LlmGenerationConfig build() {
      return new LlmGenerationConfig(this);
    }

    private static int limit(String setting, int value) {
      if (value <= 0 && value != NO_LIMIT) {
        throw new IllegalArgumentException(
            setting + " must be above 0, or -1 for no limit, not " + value);
      }
      return value;
    }
  }
}
