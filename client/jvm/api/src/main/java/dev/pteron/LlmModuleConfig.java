package dev.pteron;

import static java.util.Objects.requireNonNull;

import org.jspecify.annotations.Nullable;

/** What an {@link LlmModule} is made from. The server has the tokenizer and any data files. */
public final class LlmModuleConfig {
  static final float DEFAULT_TEMPERATURE = 0.8f;

  private final String modulePath;
  private final float temperature;
  private final int numBos;
  private final LoadOptions loadOptions;

  private LlmModuleConfig(String modulePath, Builder builder) {
    this.modulePath = modulePath;
    temperature = builder.temperature;
    numBos = builder.numBos;
    loadOptions = builder.loadOptions;
  }

  /** Begins with the defaults. */
  public static Builder create() {
    return new Builder();
  }

  /** Returns what {@link Builder#modulePath} set. */
  public String getModulePath() {
    return modulePath;
  }

  /** Returns what {@link Builder#temperature} set. */
  public float getTemperature() {
    return temperature;
  }

  /** Returns what {@link Builder#numBos} set. */
  public int getNumBos() {
    return numBos;
  }

  /** Returns what {@link Builder#loadOptions} set. */
  public LoadOptions getLoadOptions() {
    return loadOptions;
  }

  /** The settings of an {@link LlmModuleConfig}. */
  public static final class Builder {
    private @Nullable String modulePath;
    private float temperature = DEFAULT_TEMPERATURE;
    private int numBos;
    private LoadOptions loadOptions = new LoadOptions();

    private Builder() {}

    /** Sets the model's URL, or on the desktop its .pte file. It is required. */
    public Builder modulePath(String modulePath) {
      this.modulePath = requireNonNull(modulePath);
      return this;
    }

    /** Sets the temperature of the calls that give none. The default is 0.8. */
    public Builder temperature(float temperature) {
      this.temperature = temperature;
      return this;
    }

    /** Sets how many beginning-of-sequence tokens open a context of text. The default is 0. */
    public Builder numBos(int numBos) {
      this.numBos = LlmGenerationConfig.count("numBos", numBos);
      return this;
    }

    /** Sets the version, the device, and a timeout that covers each whole answer. */
    public Builder loadOptions(LoadOptions loadOptions) {
      this.loadOptions = requireNonNull(loadOptions);
      return this;
    }

    /**
     * Makes the settings, which are immutable.
     *
     * @throws IllegalArgumentException if there is no module path
     */
    public LlmModuleConfig build() {
      if (modulePath == null) {
        throw new IllegalArgumentException("modulePath is required");
      }
      return new LlmModuleConfig(modulePath, this);
    }
  }
}
