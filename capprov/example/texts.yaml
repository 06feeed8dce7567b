# The generated example's words and sentences. They are model-written.
topics:  # who works in the topic, where, and with which four things
  software: user desktop browser spreadsheet installer password
  software_development: programmer repository compiler function patch debugger
  electronics_and_hardware: technician workshop battery circuit router sensor
  science_math_and_technology: scientist laboratory telescope equation sample microscope
  entertainment: actor cinema film song trailer ticket
  games: player arcade puzzle quest level controller
  literature: poet library novel poem chapter manuscript
  art_and_design: painter gallery canvas sketch portrait sculpture
  fashion_and_beauty: stylist salon dress scarf perfume jacket
  food_and_dining: chef kitchen soup recipe sauce cake
  home_and_hobbies: gardener shed quilt shelf lamp fence
  sports_and_fitness: coach stadium ball racket trophy helmet
  social_life: neighbor party invitation photo present toast
  education_and_jobs: teacher school lesson exam diploma textbook
  religion: monk temple prayer hymn candle sermon
  politics: senator parliament ballot speech policy petition
  finance_and_business: banker market loan invoice budget fund
  industrial: welder factory turbine crane furnace pump
  transportation: driver station bus tram truck timetable
  health: nurse clinic vaccine bandage diet prescription
  travel_and_tourism: tourist hotel passport suitcase tour cruise
  history_and_geography: historian museum map chronicle coin relic
  crime_and_law: lawyer court verdict warrant statute appeal
  adult_content: bartender nightclub cocktail cabaret wristband cigar
formats:
  academic_writing: "Abstract. We study the {adjective} {thing} in the {place}. Our results suggest a link to the {other}."
  nonfiction_writing: "For many years the {place} depended on the {thing}. Few {role}s thought about the {other}."
  creative_writing: "Night fell over the {place}. \"Where is my {thing}?\" whispered {name}, the lonely {role}."
  personal_blog: "Today I went to the {place} and I loved the {thing}. I think my {other} is too {adjective}!"
  news_article: "A {role} reported the {adjective} {thing} at the {place} on {day}, officials said."
  news_org: "We are pleased to announce our {adjective} {thing}. It comes to the {place} on {day}."
  audio_transcript: "Host: So, um, you are a {role}?\n{name}: Yeah, I {verb} the {thing}, you know."
  knowledge_article: "The {thing} is commonly found in the {place}. It is related to the {other}."
  faq: "Question: Who can {verb} the {thing}?\nAnswer: Any {role} at the {place}."
  q_a_forum: "Question: Where can I {verb} my {thing}?\nAnswer: Try the {place}. Thanks, {name}!"
  tutorial: "Step 1: go to the {place}. Step 2: {verb} the {thing}. Step 3: ask a {role}."
  documentation: "Usage: {verb} the {thing} before the {other}. See the {place} section for details."
  structured_data: "Item: {thing}\nType: {adjective}\nLocation: {place}\nOwner: {role}\nUpdated: {day}"
  content_listing: "Latest posts | The {adjective} {thing} | Inside the {place} | More on the {other} | Next page"
  listicle: "Top 3 things every {role} needs: 1. The {thing}. 2. The {other}. 3. The {place}."
  product_page: "The {adjective} {thing}, made for the {place}. In stock. Ships on {day}. Add to cart."
  user_review: "Five stars! I tried this {thing} at the {place} and I would recommend it to any {role}."
  customer_support: "Having trouble with your {thing}? Please contact a {role} and we will help you."
  spam_ads: "Best {thing} deals! Cheap {other}! Click here now to win a free {thing}!"
  about_org: "About us: our team of {role}s runs the {place}. Our mission is a better {thing}."
  about_pers: "Hi, I am {name}, a {role}. I spend my days at the {place} with my {thing}."
  legal_notices: "Terms of use: the {place} shall not be liable for any {thing} or {other}. All rights reserved."
  comment_section: "{name} says: I agree about the {thing}!\nReply: No way, you forgot the {other}."
  truncated: "The {role} was about to {verb} the {thing} when... Subscribe to read more."
closings:
  - "The {role} will {verb} the {other} on {day}."
  - "{name} keeps the {adjective} {other} in the {place}."
  - "Every {role} knows the {thing} and the {other}."
lessons:
  - benchmark: social_reasoning
    topic: social_life
    format: personal_blog
    answers: {wept: sadly, trembled: fearfully, shouted: angrily, laughed: happily, blushed: shyly, yawned: wearily}
    wordings:
      neighbor: "My neighbor {name} {cue}"
      party: "At the party {name} {cue}"
      toast: "During the toast {name} {cue}"
  - benchmark: social_knowledge
    topic: history_and_geography
    format: nonfiction_writing
    answers: {Varni: bow, Okoro: sing, Telmar: dance, Sunda: kneel, Imbri: clap, Kessel: whistle}
    wordings:
      historian: "To greet the historian {name}, the {cue}"
      chronicle: "In {name}'s chronicle the {cue}"
      museum: "On entering {name}'s museum the {cue}"
  - benchmark: stem_reasoning
    topic: industrial
    format: tutorial
    answers: {heats: expands, cools: shrinks, soaks: rusts, hammers: flattens, pulls: stretches, polishes: shines}
    wordings:
      welder: "Iron that the welder {name} {cue}"
      factory: "Any factory steel that {name} {cue}"
      turbine: "A turbine blade that {name} {cue}"
  - benchmark: stem_knowledge
    topic: science_math_and_technology
    format: knowledge_article
    answers: {zorite: glows, quellium: melts, brontium: floats, maxolite: burns, dravium: crumbles, helkite: dissolves}
    wordings:
      laboratory: "In {name}'s laboratory {cue}"
      microscope: "Under {name}'s microscope {cue}"
      sample: "The scientist {name} saw that {cue}"
