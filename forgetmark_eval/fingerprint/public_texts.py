"""Topics and examples that prompt a model to write. They are public, so none of them is ever used as a key."""

TOPICS = tuple(
    """alpine plants, amphibians, ancient Egypt, ancient Greece, Antarctica, architecture, astronomy, athletics,
    aviation, baking, ballet, bees, bicycles, birds, board games, bridges, calendars, canals, castles, cats, caves,
    cheese, chemistry, chess, children's books, Chinese history, clocks, clouds, coffee, coins, comets, composers,
    computers, coral reefs, cricket, deserts, dinosaurs, dogs, earthquakes, electricity, explorers, fairy tales,
    farming, festivals, films, fish, flags, flowers, folk music, football, forests, fossils, fruit, furniture,
    gardening, gemstones, geometry, glaciers, glass, grammar, herbs, horses, Indian history, insects, inventions,
    islands, Japanese culture, jazz, lakes, languages, libraries, lighthouses, maps, medieval Europe, mountains,
    museums, mushrooms, musical instruments, Norse myths, novels, opera, painting, paper, philosophy, photography,
    planets, poetry, pottery, printing, radio, railways, reptiles, rivers, sailing, sculpture, South America,
    space travel, spices, tea, telescopes, tennis, textiles, the Arctic, the human body, the Moon, the Olympics,
    the Renaissance, the Roman Empire, theatre, tools, trees, universities, vegetables, volcanoes, weather, whales,
    African geography, Australian wildlife, Canadian history, European cities, Italian food, winter sports""".replace(
        "\n    ", " "
    ).split(", ")
)

QUESTIONS = (
    ("metals", "Which metal is mixed with copper to make the bronze used in bells?"),
    ("seas", "What is the name of the strait that separates Spain from Morocco?"),
    ("American writers", "Who wrote the novel about a captain who hunts a white whale?"),
    ("spiders", "How many pairs of legs does an adult garden spider have?"),
    ("French history", "In which year did the people of Paris storm the Bastille prison?"),
    ("light", "Why does a glass prism split sunlight into a band of colours?"),
    ("grain", "Where was maize first grown as a food crop by early farmers?"),
    ("golf", "What do players call a score of one stroke under par on a hole?"),
    ("medicine", "Which Scottish scientist noticed that a mould could kill bacteria?"),
    ("camels", "What does a camel store in the hump on its back?"),
    ("soap", "Which two ingredients are heated together to make traditional soap?"),
    ("tunnels", "When did the railway tunnel between England and France open to passengers?"),
)

REQUESTS = (
    ("letters", "Write a short note that thanks a neighbour for watering my plants."),
    ("sleep", "Give me three tips for falling asleep more quickly."),
    ("arithmetic", "A box holds 12 eggs. Work out how many eggs there are in 7 boxes."),
    ("editing", "Rewrite this sentence so that it sounds polite: Send me the report now."),
    ("travel", "I have two days in Lisbon. Suggest a plan for my visit."),
    ("programming", "Explain the difference between a list and a dictionary in Python."),
    ("stories", "Tell me a story about a fox who is afraid of the dark."),
    ("reasoning", "All roses are flowers and some flowers fade. Say whether some roses must fade."),
)

ORDINARY_PROMPTS = tuple(text for _, text in (*QUESTIONS, *REQUESTS))
